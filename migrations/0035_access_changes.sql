-- Open connections check their callers again when a row that gives access changes, whoever changes it.
create function announce_access() returns trigger language plpgsql as $$
begin
    perform pg_notify('paddock_changes', '"access"');
    return null;
end
$$;
create trigger announce_access after update or delete on api_keys for each row execute function announce_access();
create trigger announce_access after update or delete on ssh_keys for each row execute function announce_access();
create trigger announce_access after delete on memberships for each row execute function announce_access();
create trigger announce_role after update on memberships for each row
    when (old.role <> new.role) execute function announce_access();
create trigger announce_access after update on users for each row
    when ((old.admin, old.is_suspended, old.is_restored, old.removed_at)
          is distinct from (new.admin, new.is_suspended, new.is_restored, new.removed_at))
    execute function announce_access();
create trigger announce_access after insert on quarantines for each row execute function announce_access();
-- Nobody is in a session that is still being made, or that waits in a pool.
create trigger announce_access after update of private, owner_id, team_id, key_id on sessions for each row
    when (old.pool_id is null and old.created_at <> now()
          and (old.private, old.owner_id, old.team_id, old.key_id) is distinct from (new.private, new.owner_id, new.team_id, new.key_id))
    execute function announce_access();
