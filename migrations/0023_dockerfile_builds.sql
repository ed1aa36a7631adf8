-- A Dockerfile is built in a session of its own, and the template's steps then run in a second session.
alter table builds add column steps_session_id uuid references sessions;
