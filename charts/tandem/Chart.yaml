apiVersion: v2
name: tandem
description: The operator that turns an InferenceService into routers and prefill and decode workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
