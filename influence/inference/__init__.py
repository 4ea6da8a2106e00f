"""Prediction with a trained run: probabilities, lists, explanations and expected adopter counts."""
