-- What the host has said that it can enforce.
alter table hosts add column capabilities jsonb not null default '[]';

-- Why its host must hold it, with no egress. A request to run it clears this.
alter table sessions add column fault text;
