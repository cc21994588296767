"""The seeded plan: which agents exist, and which fault each one meets at which job."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

LEAD = "@lead"
STALL_TIMEOUT_SECONDS = 6
HELD_ALERT_SECONDS = 10
PROVIDER_FAULTS = ("http-400", "http-503", "cut-stream", "usage-limit")
LEAD_FAULTS = (*PROVIDER_FAULTS, "harness-kill", "daemon-kill", "dialog")
# The model mishandles one Task. `script.py` describes each of these.
TASK_FAULTS = ("forgotten", "ignored", "abandoned", "endless")
FAULT_KINDS = (*LEAD_FAULTS, *TASK_FAULTS)
TASKS_PER_FAULT = 4
OUTAGE_SECONDS = (1, 8)  # the longer one also fails the first repeat of a wake


class Fault(NamedTuple):
    kind: str
    first_job: int  # it occurs at its agent's first opportunity from this job on
    seconds: int  # of an outage of the provider or the daemon


@dataclass
class Plan:
    job_count: int
    workers: list[str]  # job n goes to `workers[n % len(workers)]`
    manual_worker: str  # the one without autostart
    faults: dict[str, list[Fault]]  # by agent, in order


def build_plan(seed, job_count, harness_names, kinds):
    generator = random.Random(seed)
    workers = [f"@{name}" for name in harness_names]
    manual_worker = generator.choice(workers)
    pairs = [(agent, kind) for agent in workers for kind in kinds]
    generator.shuffle(pairs)
    # The smallest plan has each kind once, and a kill both with and without autostart.
    manual_kill = manual_worker, "harness-kill"
    selected = [manual_kill] if manual_kill in pairs else []
    for kind in kinds:
        counts = Counter(agent for agent, _ in selected)
        candidates = [pair for pair in pairs if pair[1] == kind and pair not in selected]
        selected.append(min(candidates, key=lambda pair: counts[pair[0]]))
    fault_count = max(job_count // TASKS_PER_FAULT + 1, len(selected))
    pairs += [(LEAD, kind) for kind in kinds if kind in LEAD_FAULTS]
    selected += [pair for pair in pairs if pair not in selected]
    selected = selected[:fault_count]
    generator.shuffle(selected)
    # Nothing restarts that worker for 90 s, so its kill must not delay its other faults.
    selected.sort(key=lambda pair: pair == manual_kill)
    faults = {}
    for agent in (LEAD, *workers):
        own_kinds = [kind for each, kind in selected if each == agent]
        jobs = sorted(generator.randrange(job_count * 2 // 3) for _ in own_kinds)
        faults[agent] = [
            Fault(kind, job, generator.choice(OUTAGE_SECONDS))
            for kind, job in zip(own_kinds, jobs, strict=True)
        ]
    return Plan(job_count, workers, manual_worker, faults)
