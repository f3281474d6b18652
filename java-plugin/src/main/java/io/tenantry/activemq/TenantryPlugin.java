package io.tenantry.activemq;

import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import io.tenantry.internal.Settings;
import io.tenantry.internal.Settings.Mode;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.SslContext;

/**
 * Isolates tenants on an ActiveMQ broker.
 *
 * <p>Each setting is a bean property and a system property of the same name. The system property
 * wins.
 */
public final class TenantryPlugin implements BrokerPlugin {
  private final Map<String, String> properties = new TreeMap<>();
  private final Map<String, String> nodeOptions = new TreeMap<>();
  private final Standby standby = new Standby();
  private String identityDir;
  private String auditLog;
  private String ticketConnectors = "";
  private SslContext ticketSslContext;

  /** Makes a plugin with the default settings, which enforce the policy. */
  public TenantryPlugin() {}

  @Override
  public Broker installPlugin(Broker next) throws Exception {
    BrokerService service = next.getBrokerService();
    List<BrokerPlugin> plugins =
        Arrays.asList(service.getPlugins() == null ? new BrokerPlugin[0] : service.getPlugins());
    int position = plugins.indexOf(this);
    if (position >= 0 && position < plugins.size() - 1) {
      // The last plugin sees each command first. The broker is iterating over this array, so it
      // will reach this plugin again at the end.
      Collections.rotate(plugins.subList(position, plugins.size()), -1);
      return plugins.get(position).installPlugin(next);
    }

    standby.stop();
    Settings settings = settings();
    settings.warnings.forEach(warning -> Report.LOG.warn("Tenantry: {}", warning));
    if (settings.mode == Mode.OFF) {
      return next;
    }
    Native.logTo(Report::fromNode);
    Journal journal = new Journal(service);
    Report report = new Report(settings, auditFile(service));
    Handle node = identityDir == null ? null : Handle.node(identityDir, nodeOptions);
    TicketConnectors tickets = new TicketConnectors(ticketConnectors, ticketSslContext);
    return TenantBroker.install(next, new Guard(settings, node, report, journal), tickets);
  }

  private Settings settings() {
    Map<String, String> given = new TreeMap<>(properties);
    for (String name : System.getProperties().stringPropertyNames()) {
      // Names with a dot are skipped, because another program's property, such as tenant.id, would
      // otherwise be taken for a misspelt setting.
      if (name.indexOf('.') < 0 && Native.resemblesSetting(name)) {
        given.put(name, System.getProperty(name));
      }
    }
    return Settings.of(given);
  }

  private void renewWhileWaiting() {
    String setting = "broker_security_enabled";
    standby.restart(
        identityDir,
        new TreeMap<>(nodeOptions),
        System.getProperty(setting, properties.get(setting)));
  }

  private String auditFile(BrokerService service) throws IOException {
    if (auditLog != null) {
      return auditLog;
    }
    Path directory = Files.createDirectories(service.getDataDirectoryFile().toPath());
    return directory.resolve("tenantry-audit.jsonl").toString();
  }

  /** The broker's identity directory. */
  public void setIdentityDir(String directory) {
    identityDir = directory;
    renewWhileWaiting();
  }

  /** A file with a join token, read only if the identity directory is not enrolled yet. */
  public void setTokenFile(String file) {
    nodeOptions.put("token_file", file);
    renewWhileWaiting();
  }

  /** The name to enrol under, unless the token fixes it. */
  public void setAgent(String name) {
    nodeOptions.put("agent", name);
    renewWhileWaiting();
  }

  /** The audit log, by default {@code tenantry-audit.jsonl} in the broker's data directory. */
  public void setAuditLog(String file) {
    auditLog = file;
  }

  /** The names of the {@code wss} transport connectors that take tickets, separated by commas. */
  public void setTicketConnectors(String names) {
    ticketConnectors = names;
  }

  /** A certificate that browsers trust, which those connectors present in place of the broker's. */
  public void setTicketSslContext(SslContext context) {
    ticketSslContext = context;
  }

  /** {@code true}, {@code audit} or {@code false}. */
  public void setBroker_security_enabled(String value) {
    properties.put("broker_security_enabled", value);
    renewWhileWaiting();
  }

  /** If false, a client without a certificate may assert its identity. */
  public void setBroker_require_client_auth(String value) {
    properties.put("broker_require_client_auth", value);
  }

  /** The password of asserted identities. */
  public void setBroker_security_secret(String value) {
    properties.put("broker_security_secret", value);
  }

  /** If false, the broker's own key and trust stores stay. */
  public void setSecurity_regional_ca(String value) {
    properties.put("security_regional_ca", value);
  }

  /** If false, flat names are allowed too. */
  public void setTenant_namespacing(String value) {
    properties.put("tenant_namespacing", value);
  }

  /** The flat names that all tenants share. */
  public void setBroker_shared_destinations(String value) {
    properties.put("broker_shared_destinations", value);
  }

  /** The tenants that reach every destination. */
  public void setBroker_superuser_tenants(String value) {
    properties.put("broker_superuser_tenants", value);
  }

  /** The regions that may issue superusers. */
  public void setBroker_superuser_regions(String value) {
    properties.put("broker_superuser_regions", value);
  }

  /** Regions that no bundle names, the broker's own first. */
  public void setBroker_regions(String value) {
    properties.put("broker_regions", value);
  }

  /** The tenants that each peer carries, as {@code west/mq=acme,globex;hub=*}. */
  public void setBridge_tenants(String value) {
    properties.put("bridge_tenants", value);
  }

  /** Existing names by tenant, as {@code acme=orders,billing.>;globex=jobs}. */
  public void setLegacy_destinations(String value) {
    properties.put("legacy_destinations", value);
  }

  /** The stamp on a local client's messages to flat names. */
  public void setTenant_id(String value) {
    properties.put("tenant_id", value);
  }

  /** If true, allowed operations are logged too. */
  public void setBroker_security_log_allow(String value) {
    properties.put("broker_security_log_allow", value);
  }

  /** Each tenant's most connections. */
  public void setTenant_max_connections(String value) {
    properties.put("tenant_max_connections", value);
  }

  /** Each tenant's most consumers, offline durable subscriptions included. */
  public void setTenant_max_subscriptions(String value) {
    properties.put("tenant_max_subscriptions", value);
  }

  /** Each tenant's most destinations. */
  public void setTenant_max_destinations(String value) {
    properties.put("tenant_max_destinations", value);
  }

  /** The most bytes of messages that the broker holds for each tenant. */
  public void setTenant_max_bytes(String value) {
    properties.put("tenant_max_bytes", value);
  }

  /** Each tenant's most messages a second. */
  public void setTenant_max_rate(String value) {
    properties.put("tenant_max_rate", value);
  }
}
