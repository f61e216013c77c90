"""The same run, while things go wrong: python examples/online_rl/with_faults.py OUT [--steps N]

It gets a bad put, and then loses its recorder, its queue, the queue's folder and its trainer. It still learns.
"""

import sys

from run import main

from datastream import Sample, wire


def train_with_faults(job):
    options = ["--bad-rollouts", "skip", "--save-every", max(job.steps // 10, 1)]
    job.start_all(*options)

    job.wait(0.1 * job.steps)
    print("A worker sends a token that the model does not have.", file=sys.stderr)
    with wire.Client(job.urls["queue"]) as client:
        shared = {
            "rollout_log_probs": [-1],
            "group_id": "broken",
            "weight_versions": [job.metrics()[-1]["weight_version"]],
        }
        client.put([Sample([1, 99], 1, reward=reward, **shared) for reward in (0, 1)], key="the bad put")

    job.wait(0.2 * job.steps)
    print("The recorder is killed in the middle of its episodes, and starts again.", file=sys.stderr)
    job.recorder.kill(), job.recorder.wait()
    job.start_recorder()

    job.wait(0.3 * job.steps)
    print("The queue is killed, and starts again.", file=sys.stderr)
    job.queue.kill(), job.queue.wait()
    job.start_queue()

    job.wait(0.5 * job.steps)
    print("The queue's disk is lost, and it starts on a new folder.", file=sys.stderr)
    job.queue.kill(), job.queue.wait()
    job.start_queue("new-queue")

    job.wait(0.7 * job.steps)
    print("The trainer is killed, and resumes.", file=sys.stderr)
    job.trainer.kill(), job.trainer.wait()
    job.start_trainer(*options, "--resume")
    job.wait()


if __name__ == "__main__":
    main(train_with_faults, __doc__)
