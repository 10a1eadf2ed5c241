"""From logs to a decision: importing, off-policy evaluation, model selection and prediction."""
