create type event_class as enum ('claims', 'traffic');

-- What guests have added to the trail on the last day on which they added anything. The trail's lock guards it.
create table event_usage (
    -- A session or a team. As in the trail, there is no foreign key.
    subject uuid not null,
    class event_class not null,
    -- In UTC.
    day date not null,
    bytes bigint not null,
    -- The session's trail says that the session is past its quota, and its host has been told.
    is_announced boolean not null,
    primary key (subject, class)
);
