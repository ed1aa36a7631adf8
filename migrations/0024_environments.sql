alter table templates
    -- When a session last asked for a project's environment. Only such templates expire.
    add column used_at timestamptz not null default now(),
    -- Set for the environment of a private session.
    add column private_to uuid references users;
