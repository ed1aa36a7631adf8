-- Only runs have asked for such a build, so the build stops once none of them waits.
alter table builds add column is_for_runs boolean not null default false;
