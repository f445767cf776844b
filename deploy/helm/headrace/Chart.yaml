apiVersion: v2
name: headrace
description: A small, fast LLM inference and serving engine
version: 0.1.0
kubeVersion: ">=1.25.0-0"
