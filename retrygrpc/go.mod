module github.com/retry/retry/retrygrpc

go 1.27.0

require (
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
	github.com/stretchr/testify v1.12.1
	golang.org/x/net v0.65.0
	google.golang.org/genproto/googleapis/rpc v0.0.0-20261221170044-6871568f69e5
	google.golang.org/grpc v1.86.0
	google.golang.org/protobuf v1.36.12
	pgregory.net/rapid v1.3.0
)

require (
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/text v0.45.0 // indirect
)
