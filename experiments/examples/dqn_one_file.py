"""DQN in one file, in the style of CleanRL. The lines that pertools adds are marked.

Run it with `python -m experiments.examples.dqn_one_file`. It needs the torch and gym extras, and
with `--track` the wandb extra.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import pertools as pt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="CartPole-v1", help="with vectors and discrete actions")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--total-timesteps", type=int, default=50_000)
parser.add_argument("--learning-starts", type=int, default=1000)
parser.add_argument("--train-frequency", type=int, default=4)
parser.add_argument("--target-frequency", type=int, default=200)
parser.add_argument("--buffer-size", type=int, default=50_000)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--learning-rate", type=float, default=2e-3)
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--track", action="store_true", help="log to Weights & Biases")
parser.add_argument("--folder", help="a new folder for the recording")


def train(args: argparse.Namespace) -> None:
    run = None
    if args.track:
        import wandb

        run = wandb.init(project="pertools", config=vars(args))
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    random = np.random.default_rng(args.seed)
    env = gym.make(args.env_id)
    actions = env.action_space.n
    q_network = nn.Sequential(
        nn.Linear(env.observation_space.shape[0], 128), nn.ReLU(),
        nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions),
    )  # fmt: skip
    target_network = copy.deepcopy(q_network)
    optimizer = torch.optim.Adam(q_network.parameters(), lr=args.learning_rate)

    global_step = 0
    recorder = pt.Recorder(step=lambda: global_step, wandb=run, folder=args.folder)  # pertools
    rb = pt.ReplayBuffer(args.buffer_size, seed=args.seed, recorder=recorder)  # pertools

    obs, _ = env.reset(seed=args.seed)
    episodic_return = 0.0
    for global_step in range(1, args.total_timesteps + 1):
        if random.random() < max(0.05, 1 - 10 * global_step / args.total_timesteps):
            action = int(random.integers(actions))
        else:
            with torch.no_grad():
                action = int(q_network(torch.as_tensor(obs).float()).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": float(reward), "next_obs": next_obs}
        rb.add(step | {"terminated": terminated})  # pertools
        obs = next_obs
        episodic_return += float(reward)
        if terminated or truncated:
            print(f"global_step={global_step}, episodic_return={episodic_return:g}")
            if run is not None:
                run.log({"episodic_return": episodic_return}, step=global_step)
            obs, _ = env.reset()
            episodic_return = 0.0

        if global_step > args.learning_starts and global_step % args.train_frequency == 0:
            batch = rb.sample(args.batch_size)  # pertools
            data = {name: torch.as_tensor(column).float() for name, column in batch.data.items()}
            with torch.no_grad():
                later = target_network(data["next_obs"]).max(1).values
                targets = data["reward"] + args.gamma * (1 - data["terminated"]) * later
            values = q_network(data["obs"]).gather(1, data["action"].long()[:, None])[:, 0]
            losses = nn.functional.huber_loss(values, targets, reduction="none")
            loss = (torch.as_tensor(batch.weights) * losses).mean()  # pertools
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rb.update(batch.ids, targets - values)  # pertools
        if global_step % args.target_frequency == 0:
            target_network.load_state_dict(q_network.state_dict())

    if args.track or args.folder:
        recorder.flush()  # pertools
    if run is not None:
        run.finish()
    env.close()


if __name__ == "__main__":
    train(parser.parse_args())
