"""`python -m dclmdb_ext.rollback`, and `rollback.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.rollback import main

if __name__ == "__main__":
    sys.exit(main())
