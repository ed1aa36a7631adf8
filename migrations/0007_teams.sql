alter table teams add column quota jsonb not null default '{}';

alter table policies add column is_ceiling boolean not null default false;
create unique index on policies (team_id) where is_ceiling;

alter table sessions add column private boolean not null default false;
create index on sessions (team_id) where private;
create index on sessions (born_of) where born_of is not null;

-- `limited` are the teams in which the viewer sees no private session but their own.
create function is_hidden(private boolean, owner uuid, team uuid, viewer uuid, limited uuid[]) returns boolean
language sql immutable
as $$ select private and owner <> viewer and team = any(limited) $$;

alter table users
    add column email text,
    -- The OIDC issuer and subject that first signed in with that address.
    add column identity text;
create unique index on users (email) where removed_at is null;
create unique index on users (identity) where removed_at is null;

-- A signed-in browser has an API key too, in its cookie.
alter table api_keys
    add column scope text not null default 'full',
    add column browser_until timestamptz,
    -- The key that made its sign-in link.
    add column parent_id uuid references api_keys on delete cascade;

create table sign_in_codes (
    secret_hash bytea primary key,
    key_id uuid not null references api_keys on delete cascade,
    expires_at timestamptz not null
);
