-- A browser's cookie used to be a whole API key, and a guest may have received it.
update api_keys set browser_until = now() where browser_until > now();

-- The owner of what Paddock makes for itself. It is marked as removed so that no list shows it and
-- nobody can act as it, and no person can have its name.
insert into users (id, name, admin, removed_at)
values ('00000000-0000-0000-0000-000000000001', '(paddock)', false, now());

-- A waiting run must not start from an agent's template that a member could have built.
update runs set state = 'installing'
where state = 'queued' and session_id is null and plan ->> 'install' is not null;

-- Someone has lost the use of a team, or of all teams, and their work there is yet to be stopped.
create table departures (
    id uuid primary key,
    user_id uuid not null references users,
    team_id uuid references teams,
    actor text not null
);
