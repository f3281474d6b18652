package io.tenantry.internal;

import java.util.List;
import java.util.Map;

/** A broker's settings, as the core has checked and read them. A limit of 0 is no limit. */
public final class Settings {
  /** Whether policy is enforced. */
  public enum Mode {
    ENFORCE,
    AUDIT,
    OFF
  }

  public final Mode mode;
  public final boolean logAllow;
  public final boolean requireClientAuth;
  public final boolean regionalCa;
  public final long maxConnections;
  public final long maxSubscriptions;
  public final long maxDestinations;
  public final long maxBytes;
  public final long maxRate;
  public final List<String> warnings;
  final Handle handle;

  public Settings(Map<String, String> given) {
    String[] names = given.keySet().toArray(new String[0]);
    handle = new Handle(Native.settingsNew(names, given.values().toArray(new String[0])));
    List<String> read = List.of(handle.call(Native::settingsRead));
    mode = Mode.valueOf(read.get(0));
    logAllow = Boolean.parseBoolean(read.get(1));
    requireClientAuth = Boolean.parseBoolean(read.get(2));
    regionalCa = Boolean.parseBoolean(read.get(3));
    maxConnections = Long.parseLong(read.get(4));
    maxSubscriptions = Long.parseLong(read.get(5));
    maxDestinations = Long.parseLong(read.get(6));
    maxBytes = Long.parseLong(read.get(7));
    maxRate = Long.parseLong(read.get(8));
    warnings = read.subList(9, read.size());
  }
}
