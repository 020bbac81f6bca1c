"""How often a router looks for requests to move, and at how many. The simulator does the same."""

ROUND_S = 0.25
REST_AFTER_STAYING_NS = 10**9
REST_AFTER_MOVING_NS = 5 * 10**9  # or after trying to
OF_A_CROWD = 4  # of those that wait, and of the streams
