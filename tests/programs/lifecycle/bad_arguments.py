import sys

from staging import say

import gilmon

try:
    with eval(sys.argv[1], {name: getattr(gilmon, name) for name in gilmon.__all__}):
        say("ran")
except gilmon.GilmonError as error:
    say(str(error))
