"""What Alembic runs, on the connection that `migrate` gives it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="tokenway_version")
context.run_migrations()
