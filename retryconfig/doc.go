// Package retryconfig builds policies and breakers from a YAML or JSON file, so
// that operators can change them without a rebuild.
//
//	services:
//	  "*":  # any other name; the named services inherit from it
//	    max_elapsed: 20s
//	  payments:
//	    schedule: {initial: 50ms, max: 2s, retries: 5}
//	    breaker:
//	      trip: Rate(0.5, 10, 15s)
//	      cooldown: 10s
//
// Read the file with [Load], and call [File.Build] to get a [Registry]. On each
// call, ask the registry for the service's [Registry.Policy] and
// [Registry.Breaker]. An HTTP or gRPC client can do that for you:
//
//	&retryhttp.Transport{PolicyFor: registry.Policy, Breakers: registry.Breakers()}
//
// To apply a new file while the program runs, call [Registry.Update]. The page
// docs/settings.md lists every key.
package retryconfig
