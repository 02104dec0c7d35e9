"""`python -m dclmdb_ext.abtest`, and `abtest.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.abtest import main

if __name__ == "__main__":
    sys.exit(main())
