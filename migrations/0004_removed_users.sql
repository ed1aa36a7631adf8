-- A removed user keeps their row, since what they made still names them.
alter table users
    add column removed_at timestamptz,
    drop constraint users_name_key;
create unique index on users (name) where removed_at is null;
