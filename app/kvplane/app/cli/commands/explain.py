"""`kvplane explain`"""

from collections.abc import Iterator

from kvplane.app.settings.audit import ExplainSettings
from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.common.words import counted, duration
from kvplane.controlplane.audit.query.story import Story, stories
from kvplane.controlplane.audit.store.database import reading

_MOST_VICTIMS = 5


def run(settings: ExplainSettings) -> int:
    with reading(settings.db) as database:
        found = stories(database, settings.id)
    for number, story in enumerate(found):
        if settings.json:
            print_json(story)
        else:
            print_lines([""] * bool(number) + list(_tell(story)))
    return 0


def _tell(story: Story) -> Iterator[str]:
    took = {"unfinished": "has taken", "lost": "took at least"}.get(story["outcome"], "took")
    yield f"{story['id']} {took} {duration(story['latency_s'])}: {story['answer']}."
    for section in (_facts(story), _events(story), _split(story), story["notes"]):
        if lines := [f"  {line}" for line in section]:
            yield from ("", *lines)


def _facts(story: Story) -> Iterator[str]:
    priority = f"priority {story['priority']}"
    if story["asked_priority"] not in (None, story["priority"]):
        priority += f" (it asked for {story['asked_priority']})"
    in_class = f", class {story['service_class']}" if story["service_class"] else ""
    cached = f" ({story['cached_tokens']:,} cached)" if story["cached_tokens"] else ""
    output = "" if story["output_tokens"] is None else f"{story['output_tokens']:,} of "
    first = "" if story["ttft_s"] is None else f", the first after {duration(story['ttft_s'])}"
    most = counted(story["max_tokens"], "token")
    victims = story["evicted"]
    more = f" and {len(victims) - _MOST_VICTIMS} more" * (len(victims) > _MOST_VICTIMS)
    nodes = [attempt["node"] for attempt in (*story["earlier_attempts"], story)]
    facts = {
        "outcome": story["outcome"],
        "arrived": f"{story['arrived_at']:%Y-%m-%d %H:%M:%S} UTC on {', then '.join(nodes)}",
        "model": story["model"] + (f" at {story['revision']}" if story["revision"] else ""),
        "caller": f"tenant {story['tenant']}, {priority}{in_class}",
        "its own id": story["alias"],
        "trace": story["trace_id"],
        # A request that ends before it is tokenised has no sizes.
        "prompt": story["prompt_tokens"] and counted(story["prompt_tokens"], "token") + cached,
        "output": story["max_tokens"] and f"{output}at most {most}{first}",
        "images": story["image_spans"] and _images(story),
        "drafts": story["drafted_tokens"] and _drafts(story),
        "evicted": ", ".join(victims[:_MOST_VICTIMS]) + more,
    }
    yield from aligned([[name, fact] for name, fact in facts.items() if fact], left=(0, 1))


def _images(story: Story) -> str:
    tokens = counted(story["image_tokens"], "token")
    spans = counted(story["image_spans"], "span")
    return f"{tokens} of the prompt, in {spans}; {story['encoded_tokens']:,} encoded"


def _drafts(story: Story) -> str:
    drafted = story["drafted_tokens"]
    accepted = story["accepted_tokens"]
    here = f" on {story['node']}" * bool(story["earlier_tokens"])
    share = accepted / drafted
    return f"{counted(drafted, 'token')} drafted{here}, {accepted:,} accepted ({share:.0%})"


def _events(story: Story) -> list[str]:
    rows = []
    nodes = {event.get("node") for event in story["events"] if "step" in event}
    for event in story["events"]:
        if skipped := event.get("coalesced"):
            rows.append(["", "", f"({counted(skipped, 'change')} left out)"])
        after_s = (event["at"] - story["arrived_at"]).total_seconds()
        step = f"step {event['step']}" if "step" in event else "router"
        on = f" on {event.get('node')}" * (len(nodes) > 1 and "step" in event)
        rows.append([f"{after_s:.3f} s", step + on, event["text"]])
    return aligned(rows, left=(1, 2))


def _split(story: Story) -> list[str]:
    if not story["split"]:
        return []
    pieces = [*story["split"], {"seconds": story["latency_s"], "text": "in all"}]
    rows = [
        [f"{piece['seconds']:.4f} s", f"{piece['seconds'] / story['latency_s']:.0%}", piece["text"]]
        for piece in pieces
    ]
    return aligned(rows, left=(2,))
