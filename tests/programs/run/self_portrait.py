import os
import sys

from staging import say

main = sys.modules["__main__"]
paths = os.path.abspath(sys.path[0]), os.path.abspath(__file__)
spec_name = __spec__ and __spec__.name
say([sys.argv, __name__, *paths, main.__dict__ is globals(), spec_name, "numpy" in sys.modules])
