"""Qwen3-VL's sizes and vision tower, in our own faster code. UniAR has the same trunk."""
