"""Devices, sharding, hosts and memory. Environment workers load this file: it imports no JAX."""
