"""Fine-tuning: a trained model of any origin, fitted to new inputs and classes."""
