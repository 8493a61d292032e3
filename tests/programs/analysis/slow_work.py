import gilmon
import gilmon.messages

gilmon.messages._QUIET_SECONDS = 0
gilmon.load(".")
