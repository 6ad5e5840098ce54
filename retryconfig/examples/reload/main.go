// Reload shows settings that change while a program runs. It reads its settings
// file again on SIGHUP, and serves every breaker's Stats as JSON. To give the
// breakers something to count, it gets each URL among its arguments once a second.
//
//	go run ./retryconfig/examples/reload -settings retry.yaml http://localhost:9000
//	curl localhost:8080/breakers
//	kill -HUP <the pid that it prints>
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/retryconfig"
	"github.com/retry/retry/retryhttp"
)

func main() {
	path := flag.String("settings", "retry.yaml", "the settings file")
	address := flag.String("listen", "127.0.0.1:8080", "where to serve /breakers")
	flag.Parse()

	file, err := loadFile(*path)
	if err != nil {
		log.Fatal(err)
	}
	registry, err := file.Build(retryconfig.Options{OnEvent: retry.Log(nil)})
	if err != nil {
		log.Fatal(err)
	}

	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	go func() {
		for range hangups {
			reloadSettings(registry, *path)
		}
	}()

	// The client asks the registry on every request, so it follows each update.
	client := &http.Client{Transport: &retryhttp.Transport{PolicyFor: registry.Policy, Breakers: registry.Breakers()}}
	for _, url := range flag.Args() {
		go pollURL(client, url)
	}

	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", *address)
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("pid %d is serving http://%s/breakers", os.Getpid(), listener.Addr())
	http.Handle("GET /breakers", newStatsHandler(registry))
	log.Fatal(http.Serve(listener, nil))
}

func loadFile(path string) (retryconfig.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return retryconfig.File{}, err
	}
	defer f.Close()
	return retryconfig.Load(f)
}

// reloadSettings applies the file. An invalid file changes nothing.
func reloadSettings(registry *retryconfig.Registry, path string) {
	file, err := loadFile(path)
	if err == nil {
		err = registry.Update(file)
	}
	if err != nil {
		log.Print("keeping the old settings: ", err)
		return
	}
	log.Print("reloaded the settings")
}

func newStatsHandler(registry *retryconfig.Registry) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		stats := map[string]retry.Stats{}
		for name, breaker := range registry.Breakers().All() {
			stats[name] = breaker.Stats()
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(stats) // it fails only if the client has disconnected
	}
}

func pollURL(client *http.Client, url string) {
	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, url, nil)
	if err != nil {
		log.Fatal(err)
	}
	for range time.Tick(time.Second) {
		resp, err := client.Do(req)
		if err != nil {
			log.Print(err)
			continue
		}
		_ = resp.Body.Close()
	}
}
