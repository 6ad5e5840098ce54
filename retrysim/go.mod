module github.com/retry/retry/retrysim

go 1.27.0

require (
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
	github.com/retry/retry/retryconfig v0.0.0-20270108162605-e21d77634b96
	github.com/stretchr/testify v1.12.1
)

require (
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	go.yaml.in/yaml/v4 v4.0.0 // indirect
	golang.org/x/text v0.45.0 // indirect
)
