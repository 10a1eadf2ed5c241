"""Other names for Bellmax's settings, which error messages use to suggest the right one.

They come from Stable-Baselines3, CleanRL, Dopamine, d3rlpy and earlier releases of Bellmax.
"""

_OURS = {
    "agent": "algo algorithm",
    "env": "env_id env_name gym_id environment",
    "env_args": "env_kwargs",
    "steps": "total_timesteps n_timesteps timesteps total_steps num_steps training_steps",
    "num_envs": "n_envs num_workers n_workers",
    "out": "log_dir logdir log_folder base_dir output output_dir save_path tensorboard_log",
    "start_from": "trained_agent load_path pretrained init_from",
    "warmup_steps": "learning_starts min_replay_history",
    "steps_per_update": "train_freq train_frequency update_period",
    "updates_per_cycle": "gradient_steps",
    "eval_steps": "eval_freq eval_frequency eval_interval",
    "eval_episodes": "n_eval_episodes",
    "log_steps": "log_interval",
    "checkpoint_steps": "save_freq save_interval",
    "stop_at_return": "reward_threshold",
    "patience": "max_no_improvement_evals",
    "max_seconds": "time_limit time_budget max_time",
    "frame_stack": "n_stack stack_size",
    "agent.gamma": "discount",
    "agent.n_step": "n_steps update_horizon multi_step",
    "agent.segment_steps": "n_steps num_steps rollout_length",
    "agent.trace_lambda": "gae_lambda q_lambda",
    "agent.epochs": "n_epochs update_epochs",
    "agent.minibatches": "num_minibatches",
    "agent.clip_ratio": "clip_range clip_coef",
    "agent.entropy.weight": "ent_coef",
    "agent.torso.sizes": "net_arch hidden_size hidden_sizes hidden_units policy_kwargs",
    "agent.optimizer.learning_rate": "lr",
    "agent.optimizer.clip_norm": "max_grad_norm",
    "agent.optimizer.decay_steps": "anneal_lr",
    "agent.replay.capacity_steps": "buffer_size replay_capacity replay_size replay_buffer_size",
    "agent.target.period_steps": (
        "target_update_interval target_network_frequency target_update_period"
    ),
    "agent.explore.floor": "exploration_final_eps end_e epsilon_train",
    "agent.explore.schedule.start": "exploration_initial_eps start_e",
    "agent.explore.schedule.decay_steps": "exploration_fraction epsilon_decay_period",
    "agent.memory.size": "agent.memory_size memory_size lstm_hidden_size",
    "agent.head.num_quantiles": "n_quantiles",
    "agent.head.num_atoms": "n_atoms",
    "agent.head.low": "v_min vmin",
    "agent.head.high": "v_max vmax",
}


def ours(name: str) -> list[str]:
    """Returns the settings that `name` may stand for, the most specific first."""
    word = name.lower().replace("-", "_")
    return [own for own, others in reversed(_OURS.items()) if word in others.split()]
