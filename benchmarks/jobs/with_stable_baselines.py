"""Stable-Baselines3's DQN on Pong. Each update follows four moves, which the network chooses one frame at a time."""

import ale_py
import common
import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


class Agent(stable_baselines3.DQN):  # type: ignore[misc]
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        super().train(gradient_steps, batch_size)
        common.log_step(torch.tensor(self.logger.name_to_value["train/loss"]))


gymnasium.register_envs(ale_py)
game = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
agent = Agent("CnnPolicy", game, buffer_size=1000, learning_starts=64, seed=0, device="cpu")
updates = 5 * common.STEPS  # They are short, and vary with the game.
agent.learn(agent.learning_starts + 4 * updates)
