"""The gallery: its schema, migrations, queries, snapshots and updates."""
