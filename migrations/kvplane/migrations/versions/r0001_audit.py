"""Create the audit: segments, and the requests and events that are projected from them."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "segments",
        sa.Column("node", sa.Text, primary_key=True),
        sa.Column("epoch", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("opened_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("previous_hash", sa.LargeBinary, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
        sa.Column("decisions", sa.BigInteger, nullable=False),
        sa.Column("fallback_decisions", sa.BigInteger, nullable=False),
        sa.Column("lost_entries", sa.BigInteger, nullable=False),
        sa.Column("payload", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "requests",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("alias", sa.Text, index=True),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("epoch", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("revision", sa.Text),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("priority", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("max_tokens", sa.BigInteger, nullable=False),
        sa.Column("arrived_at", sa.DateTime(timezone=True), nullable=False, index=True),
        sa.Column("first_token_at", sa.DateTime(timezone=True)),
        sa.Column("ended_at", sa.DateTime(timezone=True)),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("detail", sa.Text),
        sa.Column("output_tokens", sa.BigInteger),
        sa.Column("cached_tokens", sa.BigInteger),
        sa.Column("recomputed_tokens", sa.BigInteger),
        sa.Column("preemptions", sa.BigInteger),
        sa.Column("swaps", sa.BigInteger),
    )
    op.create_table(
        "events",
        sa.Column("request_id", sa.Text, primary_key=True),
        sa.Column("step", sa.BigInteger, primary_key=True),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("tokens", sa.BigInteger),
        sa.Column("beneficiary", sa.Text),
        sa.Column("kv", sa.Text),
        sa.Column("waits_for", sa.Text),
        sa.Column("outlook", sa.Text),
        sa.Column("needed", sa.BigInteger),
        sa.Column("available", sa.BigInteger),
        sa.Column("coalesced", sa.BigInteger, nullable=False),
    )
