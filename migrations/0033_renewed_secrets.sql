-- Where the secret's short-lived tokens come from. `sealed` is then a key that never leaves the server.
alter table secrets add column issuer jsonb;

-- The present token of such a secret. Every row can be had again from the issuer.
create table secret_tokens (
    secret_id uuid not null references secrets on delete cascade,
    secret_version uuid not null,
    -- What a GitHub App's token is narrowed to.
    repositories jsonb not null,
    -- These three are null until there has been a token.
    version uuid unique,
    sealed bytea,
    expires_at timestamptz,
    renew_at timestamptz not null,
    -- Why the last renewal failed.
    failure text,
    primary key (secret_version, repositories)
);

create index on session_access (session_id) where bindings @? '$[*].renewal';
