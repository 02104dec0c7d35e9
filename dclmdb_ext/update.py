"""`python -m dclmdb_ext.update`, and `update.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.update import main

if __name__ == "__main__":
    sys.exit(main())
