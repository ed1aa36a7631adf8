-- The cluster's search path has this schema before pg_catalog, so these functions hide Postgres's own.
-- They must exist before the migrations run, since a column's default is bound when it is declared.
create schema test_clock;
create table test_clock.skipped (length interval not null);
insert into test_clock.skipped values ('0');

create function test_clock.now() returns timestamptz language plpgsql stable
as 'begin return (select pg_catalog.now() + length from test_clock.skipped); end';

create function test_clock.clock_timestamp() returns timestamptz language plpgsql volatile
as 'begin return (select pg_catalog.clock_timestamp() + length from test_clock.skipped); end';
