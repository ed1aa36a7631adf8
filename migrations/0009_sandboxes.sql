-- Set for a session that an E2B SDK has made. It says what its `expires_at` does.
alter table sessions add column sandbox jsonb;
