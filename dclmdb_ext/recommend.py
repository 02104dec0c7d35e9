"""`python -m dclmdb_ext.recommend`, and `recommend.main(flags)` from Python."""

import sys

from dclmdb_ext.cli.recommend import main

if __name__ == "__main__":
    sys.exit(main())
