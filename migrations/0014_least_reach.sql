-- A run's session may fetch its repository, and no longer push its branch.
update sessions
set access = access - 'only_pushes' || jsonb_build_object('repository', access #> '{only_pushes,0,repo}')
where access ? 'only_pushes';

-- `policy` has the destinations of presets and secrets in `allow`. The server works it out again when it starts.
alter table sessions add column policy_is_outdated boolean not null default false;
update sessions set policy_is_outdated = true where goal <> 'deleted';
