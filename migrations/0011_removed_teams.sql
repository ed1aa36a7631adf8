-- The audit trail refers to a team for good, so its row stays.
alter table teams add column removed_at timestamptz;
