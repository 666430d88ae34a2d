import os

os.environ["TILECORE_VERIFY"] = "1"  # the IR is checked after every pass, in the processes that tests start too
