create type approval_state as enum ('pending', 'approved', 'refused', 'expired', 'withdrawn');

create table approvals (
    id uuid primary key,
    session_id uuid not null references sessions,
    -- A hash of `subject`, by which a repeat is recognised.
    fingerprint text not null,
    subject jsonb not null,
    -- The subject in one line, as the trail has it.
    what text not null,
    rule text not null,
    asked_at timestamptz not null,
    expires_at timestamptz not null,
    state approval_state not null default 'pending',
    answered_by text,
    answered_at timestamptz,
    reason text,
    -- The rules that the answer has added to the session.
    always text[] not null default '{}',
    -- After a yes, the request has been made. After a no, the guest has been told.
    is_delivered boolean not null default false
);

create index on approvals (session_id, id);
create unique index on approvals (session_id, fingerprint) where state = 'pending';

alter table session_facts
    -- The fingerprints of the questions that the host has yet to hear an answer to.
    add column awaited text[] not null default '{}',
    -- When the host paused the session's run, to wait for those answers.
    add column asleep_since timestamptz;

create index on session_facts (session_id) where asleep_since is not null;
