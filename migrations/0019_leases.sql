-- All long work is under one kind of lease. No server is at work while migrations run.
drop table leases;
create table leases (
    name text primary key,
    -- Each holder gets a new number, which its writes check. The number is a key, so a check holds up
    -- a takeover and no renewal.
    fence bigserial not null unique,
    until timestamptz not null
);

alter table runs drop driver, drop lease_until, drop fence;
alter table builds drop alive_until;
