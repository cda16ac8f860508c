apiVersion: v2
name: rdzv
description: Where the workers of a distributed job meet, get their ranks and learn who failed
type: application
version: 0.2.0
appVersion: "0.2.0"
