-- For asking what a key or a person did, and who used a secret.
create index on events (time) where source = 'server';
create index on events (time) where detail -> 'secrets' <> '[]';

-- Sinks follow the checkpoints by `id`, which is assigned under the trail's lock. Of the older checkpoints, each
-- trail's last one is enough, since it vouches for all that came before.
create sequence event_checkpoints_id_seq;
alter table event_checkpoints add column id bigint, add column hash bytea;
update event_checkpoints c set id = nextval('event_checkpoints_id_seq'), hash = h.hash
from event_heads h where (h.session_id, h.seq) = (c.session_id, c.seq);
alter table event_checkpoints alter id set default nextval('event_checkpoints_id_seq');
create index on event_checkpoints (id) where id is not null;

create table sinks (
    id uuid primary key,
    name text not null unique,
    destination text not null,
    -- The URL and the headers, sealed as secrets are.
    sealed bytea not null,
    -- The ids of the last event and the last checkpoint that the receiver has taken.
    event_id bigint not null default 0,
    checkpoint_id bigint not null default 0,
    -- How many records the receiver has taken, and then said that it drops.
    rejected bigint not null default 0,
    sent_at timestamptz,
    error text
);

-- Counts for the metrics, which only ever rise. The trail's lock guards them.
create type total_kind as enum ('denials', 'spend', 'outcomes');
create table totals (
    team_id uuid not null,
    kind total_kind not null,
    label text not null,
    value numeric not null,
    primary key (team_id, kind, label)
);
