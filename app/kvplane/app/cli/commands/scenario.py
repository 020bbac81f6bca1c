"""`kvplane scenario`"""

import json

from kvplane.app.settings.tools import ScenarioSettings
from kvplane.tools.simulator.scenario import Line, transcript
from kvplane.tools.simulator.scenario_file import read_scenario


def run(settings: ScenarioSettings) -> int:
    for line in transcript(read_scenario(settings.file)):
        print(json.dumps(line._asdict()) if settings.json else _in_words(line))
    return 0


def _in_words(line: Line) -> str:
    parts = [
        *(f"{name} gets {tokens}" for name, tokens in line.granted.items()),
        *(f"{name} waits ({reason})" for name, reason in line.deferred.items()),
        *(f"{name} is evicted for {other}" for name, other in line.preempted.items()),
        *(f"{name} ends ({outcome})" for name, outcome in line.ended.items()),
    ]
    return f"step {line.step}: {', '.join(parts)}"
