"""Proximal policy optimization on a made-up environment, with sampled actions and an early stop on the divergence.

Options: --gpu l4
"""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

ENVIRONMENTS, HORIZON = 8, 64
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.deterministic = True


def layer(inputs, outputs):
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, np.sqrt(2))
    return linear


agent = nn.Sequential(layer(16, 512), nn.Tanh(), layer(512, 6)).to(device)
optimizer = torch.optim.Adam(agent.parameters(), 3e-4, eps=1e-5)
observations = torch.zeros(HORIZON, ENVIRONMENTS, 16).to(device)
actions, log_odds, values, rewards = (torch.zeros(HORIZON, ENVIRONMENTS).to(device) for _ in range(4))
moves = np.eye(4, 16)
state = np.zeros((ENVIRONMENTS, 16))

while True:
    for moment in range(HORIZON):
        observations[moment] = torch.Tensor(state).to(device)
        with torch.no_grad():
            scores, value, push = agent(observations[moment]).split([4, 1, 1], 1)
            policy = Categorical(logits=scores)
            actions[moment] = action = policy.sample()
            log_odds[moment], values[moment] = policy.log_prob(action), value.flatten()
        state = state + moves[action.cpu().numpy()] * Normal(push, 1.0).sample().cpu().numpy()
        rewards[moment] = torch.tensor(state.sum(1)).to(device).view(-1)
    advantages = (rewards - values).flatten()
    for _ in range(4):
        for chosen in np.split(np.random.permutation(HORIZON * ENVIRONMENTS), 4):
            scores, value, _ = agent(observations.flatten(0, 1)[chosen]).split([4, 1, 1], 1)
            policy = Categorical(logits=scores)
            ratio = (policy.log_prob(actions.flatten().long()[chosen]) - log_odds.flatten()[chosen]).exp()
            gain = torch.min(ratio * advantages[chosen], ratio.clamp(0.8, 1.2) * advantages[chosen])
            loss = -gain.mean() - 0.01 * policy.entropy().mean() + value.square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            if (ratio - 1 - ratio.log()).mean() > 0.02:
                break
