apiVersion: v2
name: opwire
description: Runs tensor ops for remote callers on GPUs or CPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
