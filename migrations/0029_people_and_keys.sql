-- The last use of each API key and SSH key.
create table key_uses (
    key_id uuid primary key,
    used_at timestamptz not null,
    address text not null
);

-- The API key that made the session or the run. There is no foreign key, since a revoked key's row is deleted.
alter table sessions add column key_id uuid;
alter table runs add column key_id uuid;

alter table users add column is_suspended boolean not null default false;

-- A person's own secret hides the team's secret of the same name from that person.
alter table secrets
    add column is_personal boolean not null default false,
    -- Who may grant the secret, beside the team's owners. Null for every member.
    add column grantors uuid[],
    drop constraint secrets_team_id_name_key;
create unique index on secrets (team_id, name) where not is_personal;
create unique index on secrets (team_id, owner_id, name) where is_personal;

-- The default and the greatest `--idle` and `--ttl`.
alter table teams add column lifetimes jsonb not null default '{}';
