"""Generating on any OpenAI-compatible server: the MODEL `api:URL`.

client   HTTP: the address and its key, retries, and the chunks of one stream
turn     one reply over several requests: resuming it, and what the server can do for that
writer   such a reply as tokens to draw, push and rewind, which is all that the regulators need
reply    what a caller reads, regulated or not
"""

PREFIX = "api:"
