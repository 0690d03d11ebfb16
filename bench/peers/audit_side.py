"""Runs in mlx-dspark's environment, and prints the counts of one of its rounds for the audit."""

import json
import sys
from dataclasses import asdict

from bench.graph import FakeDevice, RoundRunner
from bench.peers.dspark import Dspark


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    target, draft, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])

    def load() -> RoundRunner:
        peer = Dspark(target, draft, "native")
        return lambda after_round: peer.generate(task, lambda **_: after_round())

    script = FakeDevice()
    with script.installed():
        print(json.dumps(asdict(script.count_round(load, task["vocab_size"]))), file=answers)


if __name__ == "__main__":
    main()
