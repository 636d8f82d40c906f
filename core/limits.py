"""The stated limits. Both ends enforce them, and docs/reference/protocol.md lists them."""

import re

PARTIES = 64
PARTY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
CHECKPOINT_NAME = re.compile(r"[0-9]{1,12}-[0-9a-f]{8}")
IDS = 20_000_000
ID_BYTES = 256
# The columns of one id; the shapes that describe a side's ids, and the length of each.
ID_PARTS, SHAPES, SHAPE_LETTERS = 8, 3, 48
BATCH_ROWS = 65_536
EMBEDDING_WIDTH = 4_096
# Classes of a score model, each of which takes its own trees.
SCORES = 100
# For each score that a party explains, and the length of each name.
NAMED_COLUMNS, REASON_LETTERS = 2, 100
LAYER_WIDTH = 8_192
LAYERS = 16
WEIGHTS = 100_000_000
# Of the first layer of a half that travels sealed, and the columns that clients agree on.
SEALED_WEIGHTS = 30_000_000
COLUMNS = 20_000
# Rows times the bottom's hidden widths, for one request.
ACTIVATIONS = 2**28
# Within BLOCK_BYTES at any embedding width.
EVALUATION_ROWS = 10_000
# A request gets recovery.step_seconds for each so many scores, since fitting takes longer.
SCORES_A_STEP = 20_000
# And for each so many of the run's rows, if it has the party go through its whole table.
ROWS_A_STEP = 100_000
EPOCHS = 100_000
SECONDS = 7 * 24 * 3600

# Far above any trained embedding, and low enough that float32 squares and sums stay finite.
MAGNITUDE = 1e6
# One step's embeddings or gradients, for one party.
BLOCK_BYTES = 256 * 2**20
CHUNK_BYTES = 2**20
MESSAGE_BYTES = 4 * 2**20
IDS_A_MESSAGE = 5_000
# One party's sealed records, under blind serving.
RECORD_BYTES = 2**30
# A piece of them gets recovery.serve_seconds so many times for each score, since no caller waits.
RECORD_PATIENCE = 12
KEPT_CHECKPOINTS = 4

# Streams that one identity may have open, and may open in a minute.
STREAMS = 4
JOINS_A_MINUTE = 60
# Enrol calls, and Renew calls, for one invitation; and the size of each request.
CERTIFICATES_A_MINUTE, CERTIFY_BYTES = 10, 8192
# TCP connections that a server holds, from everyone together.
CONNECTIONS = 1_000
# Further ones to --http, few enough to leave files for the rest under a limit of 1,024.
HTTP_CONNECTIONS = 500
# Predict calls being answered or waiting their turn.
QUEUED_CALLS = 256
# A call for more ids than the first is a bulk call, and the second is their share of the queue.
SMALL_CALL, BULK_CALLS = 32, 16
# Small calls in one request to a party.
MERGED_CALLS = 64
# Models that one process serves at a time.
SERVED_MODELS = 4
