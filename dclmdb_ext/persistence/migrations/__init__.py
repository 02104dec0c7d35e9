"""Each migration maps a format's JSON record and arrays to the next format's.

A migration uses none of the package's classes, so renaming those cannot change what it does.
"""

from dclmdb_ext.persistence.migrations import format_1, format_2

MIGRATIONS = {1: format_1.migrate_contents, 2: format_2.migrate_contents}
